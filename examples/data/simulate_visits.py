"""Writes visits.csv, a simulated cohort: `python -m examples.data.simulate_visits`.

Each patient has a disease severity that is linear in time. The hazard of death depends on the
current severity and on age. Two noisy markers measure the severity at visits about 8 months apart,
so earlier visits improve a forecast. Visits, missing values and censoring are independent of the
severity.
"""

from pathlib import Path

import numpy as np
import pandas as pd

PATH = Path(__file__).with_name("visits.csv")
DAYS_PER_YEAR = 365.25
MAX_VISIT_COUNT = 12


def simulate_visits(patient_count: int, seed: int, censor: bool = True) -> pd.DataFrame:
    """Returns one row for each visit. Without `censor`, every follow-up lasts 6 years."""
    random = np.random.default_rng(seed)
    age = random.uniform(40, 85, patient_count).round()
    intercept, slope = random.normal([[0.0], [0.15]], [[0.8], [0.25]], (2, patient_count))

    # The hazard is rate * exp(slope * years). A negative slope bounds its integral.
    rate = 0.09 * np.exp(intercept + (age - 60) / 25)
    growth = 1 + slope * random.exponential(size=patient_count) / rate
    death_years = np.where(growth > 0, np.log(np.abs(growth)) / slope, np.inf)
    dropout_years = random.exponential(12, patient_count) if censor else np.inf
    end_years = np.minimum(dropout_years, 6)
    last_day = np.ceil(np.minimum(death_years, end_years) * DAYS_PER_YEAR)

    gaps = random.integers(150, 340, (patient_count, MAX_VISIT_COUNT))
    visit_day = gaps.cumsum(1) - gaps[:, :1]
    patient, visit = np.nonzero(visit_day < last_day[:, None])
    day = visit_day[patient, visit]
    severity = intercept[patient] + slope[patient] * day / DAYS_PER_YEAR
    enrolled = np.datetime64("2012-01-01") + random.integers(0, 1500, patient_count)[patient]

    def measure_marker(scale: float, missing_fraction: float) -> np.ndarray:
        values = (scale * severity + random.normal(0, 0.5, len(day))).round(2)
        return np.where(random.random(len(day)) < missing_fraction, np.nan, values)

    return pd.DataFrame(
        {
            "patient": [f"P{index:05}" for index in patient],
            "visit": enrolled + day,
            "age": age[patient].astype(int),
            "marker_a": measure_marker(1.0, missing_fraction=0.1),
            "marker_b": measure_marker(-0.6, missing_fraction=0.3),
            "last_contact": enrolled + last_day[patient].astype(int),
            "died": (death_years <= end_years)[patient].astype(int),
        }
    )


if __name__ == "__main__":
    simulate_visits(patient_count=3000, seed=0).to_csv(PATH, index=False)
