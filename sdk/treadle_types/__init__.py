"""Plain types shared by every Treadle package. Standard library only."""
