"""What does each point of a grid cost, against its baseline?"""

from mlbench.run.session import Mode, Session


class Sweep(Mode):
    name, is_default = "sweep", True

    def run(self, session: Session) -> None:
        session.measure_grid()


MODE = Sweep
