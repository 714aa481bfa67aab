"""The settings on which a job's trainers and servers must agree."""

from typing import NamedTuple

from oarlock.fleet.model import Model
from oarlock.fleet.roles import RoleInfo


class TrainingConfig(NamedTuple):
    """One process's view of its job."""

    role_info: RoleInfo
    model: Model
    mode: str

    def lines(self) -> list[str]:
        """Describe all that must be the same in every process, for a server to compare.

        The server quotes the first line that differs. The last line is there so that a model with
        fewer parameters differs in a line, too.
        """
        trainers = self.role_info.workers
        servers = len(self.role_info.server_endpoints)
        return [
            f"{trainers} trainers and {servers} servers",
            f"{self.mode} mode",
            *map(str, self.model.values()),
            "no more parameters",
        ]
