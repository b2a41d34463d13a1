"""The Kubernetes target: a Deployment or a LeaderWorkerSet for each pool, and the router."""
