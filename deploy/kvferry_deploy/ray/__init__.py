"""The Ray target: a placement group for each replica, with the supervisor as their driver."""
