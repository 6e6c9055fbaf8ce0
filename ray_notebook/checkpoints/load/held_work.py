"""What has become of the actors and placement groups that loaded variables hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ray_notebook.checkpoints import actor_log
from ray_notebook.checkpoints.actor_log import ActorUse
from ray_notebook.checkpoints.caveats import missing_actors
from ray_notebook.checkpoints.load.loader import Loader
from ray_notebook.checkpoints.reports import Variable
from ray_notebook.checkpoints.storage.manifest import Checkpoint, with_caveats
from ray_notebook.engine import actors

_GROUP_GONE = "its placement group no longer exists; create it again"
_DOES_NOT_GO_BACK = "and an actor does not go back as variables do. Allow for that before you run those calls again."


@dataclass(frozen=True)
class HeldWork:
    """The facts about the actors and placement groups of one checkpoint, as a restore has found them."""

    checkpoint: Checkpoint
    ended_actors: set[str]
    live_groups: set[str]
    use: ActorUse

    @classmethod
    def find(cls, folder: Path, checkpoint: Checkpoint, loader: Loader) -> Self:
        """Ask Ray and the run's files about what `loader` has loaded."""
        groups = {group for name in loader.exports for group in checkpoint.entries[name].placement_groups}
        use = actor_log.read(folder, checkpoint.environment.get("actors", {})) if loader.handles else ActorUse()
        return cls(checkpoint, loader.ended_actors, actors.live_groups(groups), use)

    def describe(self, variable: Variable) -> Variable:
        """Return a loaded variable as lost if it is a handle to something that is gone, or else with its caveats."""
        if not variable.saved:
            return variable
        entry = self.checkpoint.entries[variable.name]
        ended, alive = self.ended_actors.intersection(entry.actors), set(entry.actors) - self.ended_actors
        groups_gone = not self.live_groups.issuperset(entry.placement_groups)
        if ended and variable.type == "ActorHandle":
            return Variable(variable.name, variable.type, variable.size, False, str(actors.ActorGone()))
        if groups_gone and variable.type == "PlacementGroup":
            return Variable(variable.name, variable.type, variable.size, False, _GROUP_GONE)
        caveats = []
        if ended:
            caveats.append(missing_actors(len(ended)))
        if groups_gone:
            caveats.append("It holds a placement group that no longer exists. Run again the cell that made it.")
        which = "Its actor" if variable.type == "ActorHandle" else "An actor in it"
        if not self.use.called.isdisjoint(alive):
            caveats.append(f"{which} was called after this state was saved, {_DOES_NOT_GO_BACK}")
        elif self.use.may_have_changed(alive):
            caveats.append(
                f"{which} may have been called after this state was saved, by a task or actor that has its handle, "
                f"{_DOES_NOT_GO_BACK}"
            )
        return with_caveats(variable, caveats)
