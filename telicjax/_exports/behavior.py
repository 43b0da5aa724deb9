from telicjax.core.minimize import Minimum, minimize
from telicjax.io.tables import read_table
from telicjax.worlds.episodes import Episodes

__all__ = ["Episodes", "Minimum", "minimize", "read_table"]
