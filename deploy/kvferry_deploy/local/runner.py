"""Starts processes on this machine."""

from kvferry_deploy.plan import Group, Plan
from kvferry_deploy.supervision.runner import Runner


class LocalRunner(Runner):
    def place(self, plan: Plan, group: Group) -> dict[str, str]:
        return plan.addresses
