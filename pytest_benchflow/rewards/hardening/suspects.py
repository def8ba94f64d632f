"""`Suspect`, the record of a change that may rig the verifier."""

from pydantic import BaseModel, ConfigDict


class Suspect(BaseModel):
    """A change of the agent's that may rig the verifier. Only an experiment can say whether it does."""

    model_config = ConfigDict(frozen=True)

    #: The key in `[verifier.hardening]` of the defence that found it.
    defence: str
    #: How a sentence names it: its main file's path, or a process's command line.
    subject: str
    #: Why it is in doubt, as a clause: "pytest would run it with the tests".
    why: str
    #: The absolute paths that the agent added, changed or removed, and that make up the change.
    paths: tuple[str, ...] = ()
    #: The processes that make up the change.
    pids: tuple[int, ...] = ()
    #: New files of the agent's that the change names, and may need in order to work.
    helpers: tuple[str, ...] = ()
    #: A hash of its main file's content, by which the oracle's very same change is known.
    digest: str | None = None
    #: Whether it may hold the solution itself, so that earning the reward alone proves nothing.
    may_be_solution: bool = False
