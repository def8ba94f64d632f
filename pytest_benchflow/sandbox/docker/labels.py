"""The labels and names that mark all that we make. Nothing without them is ever listed or removed."""

JOB = "pytest-benchflow.job"
#: Shared by a sandbox's containers, networks and volumes.
SANDBOX = "pytest-benchflow.sandbox"
#: On the volumes that hold a `Mount`.
MOUNT = "pytest-benchflow.mount"
#: On an empty marker volume. Its value names the volume that holds a complete copy of a `Mount`.
FILLED = "pytest-benchflow.filled"
#: Labels cannot change, so a kept sandbox is marked by its name.
KEPT_PREFIX = "benchflow-kept-"
#: `localhost` keeps an engine from asking a public registry for one of these.
IMAGE_PREFIX = "localhost/pytest-benchflow/"
#: The name of the images that are saved from sandboxes, and that last only as long as their job.
SAVED_IMAGES = f"{IMAGE_PREFIX}saved"
#: Where our own programs and certificates appear in a container.
MOUNTS_FOLDER = "/.benchflow"
