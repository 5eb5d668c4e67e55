from ci_matrix.agent.record import (
    NAME_START,  # MOVED
    PROFILE,  # MOVED
    ArtifactName,  # MOVED
    artifact_name,  # MOVED
    parse_artifact_name,  # MOVED
    runner_key,  # MOVED
)

__all__ = ["NAME_START", "PROFILE", "ArtifactName", "artifact_name", "parse_artifact_name", "runner_key"]
