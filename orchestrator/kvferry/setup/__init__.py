"""A topology, a site and the catalog, resolved into what each pool will run."""
