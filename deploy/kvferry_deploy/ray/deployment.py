"""On Ray, the supervisor and the router run on the node where `kvferry up` was called."""

import importlib.util

from kvferry_deploy.local.deployment import LocalDeployment
from kvferry_deploy.local.ports import require_free_ports
from kvferry_deploy.status import DeployError


class RayDeployment(LocalDeployment):
    def _environment(self) -> dict[str, str]:
        defaults = {"RAY_USAGE_STATS_ENABLED": "0"}
        if self.plan.cluster.ray_address == "local":  # This keeps its ports on loopback.
            defaults["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        return defaults | super()._environment()

    def _check_machine(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise DeployError("this target needs Ray. Install the same version as the cluster's.")
        require_free_ports(self.plan, [self.plan.router])
