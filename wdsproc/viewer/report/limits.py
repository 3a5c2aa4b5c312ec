"""Keep the page small, and say what that costs."""

from dataclasses import dataclass


@dataclass
class Budget:
    """An allowance of bytes or characters that is spent in the order of asking."""

    left: int

    def allows(self, cost: int) -> bool:
        """If so, the cost is spent."""
        if cost > self.left:
            return False
        self.left -= cost
        return True


def shortened(text: object, most: int) -> str:
    """A text that is cut says so, and by how much."""
    whole = str(text)
    return whole if len(whole) <= most else f"{whole[:most]}… [{len(whole) - most:,} more characters]"
