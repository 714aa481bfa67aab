"""A job with parameter servers, any of which may be lost like a trainer."""

from typing import ClassVar

from oarlock.env.rank_id import RankId
from soak import starts
from soak.stepping import PROGRAMS, SteppingTrial
from soak.trials.restarts import check_no_saved_step_is_lost


class ServerTrial(SteppingTrial):
    program = PROGRAMS / "parameter_server.py"
    starts: ClassVar = {starts.launch: 3, starts.detach: 2, starts.by_hand: 1}
    sizes = 2, 2, 3
    preloaded = "oarlock.fleet"
    preload_chance = 0.85

    def choose_options(self):
        super().choose_options()
        self.options["server_num"] = self.random.choice([1, 2 // self.hosts])
        servers = self.hosts * self.options["server_num"]
        self.other_ranks = [RankId("server", index).number for index in range(servers)]
        self.settings["is_async"] = self.has("async servers", 0.4)

    def check_files(self):
        check_no_saved_step_is_lost(self)
