"""The `profsync` tab in TensorBoard.

TensorBoard imports this module with no error handling, but only logs what goes wrong in `load`. So all else that the
tab needs is imported there.
"""

from typing import Any

from tensorboard.plugins.base_plugin import TBLoader


class Loader(TBLoader):  # type: ignore[misc]
    def load(self, context: Any) -> Any:
        if not context.logdir:  # With --logdir_spec there are several.
            return None
        from profsync.tab.plugin import Plugin

        return Plugin(context.logdir)
