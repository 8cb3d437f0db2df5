"""The command that checks an installation."""

from dataclasses import dataclass


@dataclass
class Doctor:
    """Show the versions and devices, and train briefly on each kind of device. It exits with 0 only if all is well."""

    warp: bool = False  # Try a step of MuJoCo Warp on a CPU too. Its first build takes a minute or two.

    def __call__(self) -> int:
        from purejaxgdpo.runner import doctor
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        problems = 0
        for finding in doctor.findings(self.warp):
            print(f"{'ok' if finding.is_well else 'PROBLEM':8}{finding.subject}: {finding.text}", flush=True)
            problems += not finding.is_well
        print(f"{problems} of these need attention." if problems else "All is well.")
        return int(problems > 0)
