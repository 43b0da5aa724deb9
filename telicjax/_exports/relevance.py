from telicjax.worlds.tasks import TaskFamily

__all__ = ["TaskFamily"]
