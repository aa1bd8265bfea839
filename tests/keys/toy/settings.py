from pydantic import BaseModel


class FitSettings(BaseModel):
    rate: float = 0.1
    """The step size."""

    def doubled_rate(self):
        return 2 * self.rate
