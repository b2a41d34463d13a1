"""The orchestrator: from a topology and a site, through checks, to a plan."""
