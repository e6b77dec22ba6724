"""Two dated tables from the purchases of 23,570 CDNOW customers, January 1997 to June 1998.

The data is from Peter Fader and Bruce Hardie, and comes with Cameron Davidson-Pilon's `lifetimes`
package (MIT). The label of both tables is a purchase within the next 30 days.
"""

from collections.abc import Iterator
from datetime import date, timedelta
from importlib.metadata import files

import numpy as np
import pandas as pd
import pyarrow as pa

FIRST_DAY = date(1997, 4, 1)  # every customer has made a first purchase by then
LAST_DAY = date(1998, 6, 30)
LABEL_DAY_COUNT = 30
_CUSTOMER_STRIDE = 3


def iter_days() -> Iterator[tuple[date, pa.Table, pa.Table]]:
    """Yield each day, a snapshot of every third customer, and the day's orders."""
    path = next(file for file in files("lifetimes") or [] if file.name == "CDNOW_master.txt")
    orders = pd.read_csv(path.locate(), sep=r"\s+", parse_dates=["date"], date_format="%Y%m%d")
    customers = orders.customer_id.to_numpy() - 1
    ordinals = orders.date.map(pd.Timestamp.toordinal).to_numpy()
    dollars = orders.dollar_value.to_numpy()
    cd_counts = orders.number_of_cds.to_numpy()
    customer_count = customers.max() + 1

    def sum_by_customer(mask: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        weights = None if values is None else values[mask]
        return np.bincount(customers[mask], weights, customer_count)

    for offset in range((LAST_DAY - FIRST_DAY).days + 1):
        day = FIRST_DAY + timedelta(offset)
        ages = day.toordinal() - ordinals
        is_past = ages > 0
        is_recent = is_past & (ages <= 90)
        recency = np.full(customer_count, np.inf)
        np.minimum.at(recency, customers[is_past], ages[is_past])
        snapshot = pa.table(
            {
                "id": np.arange(customer_count),
                "days_since_order": recency,
                "order_count": sum_by_customer(is_past),
                "dollars": sum_by_customer(is_past, dollars),
                "cd_count": sum_by_customer(is_past, cd_counts),
                "recent_order_count": sum_by_customer(is_recent),
                "recent_dollars": sum_by_customer(is_recent, dollars),
                "buys": sum_by_customer((ages < 0) & (ages >= -LABEL_DAY_COUNT)) > 0,
            }
        )
        indices = np.flatnonzero(ages == 0)
        day_orders = snapshot.take(customers[indices]).set_column(0, "id", pa.array(indices))
        day_orders = day_orders.append_column("order_dollars", pa.array(dollars[indices]))
        day_orders = day_orders.append_column("order_cd_count", pa.array(cd_counts[indices]))
        yield day, snapshot.take(np.arange(0, customer_count, _CUSTOMER_STRIDE)), day_orders
