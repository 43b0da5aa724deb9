from telicjax.io.tables import read_table
from telicjax.worlds.episodes import Episodes

__all__ = ["Episodes", "read_table"]
