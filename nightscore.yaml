# The demo project. `make demo` lays out the data, and runs a few days.
jobs:
  flights:
    input: data/flights/features/date={date}
    keys: [flight_id]
    models: [late_arrival, late_arrival_linear, taxi_minutes]
    output: scores/flights

schedule:
  cron: "0 2 * * *"
  timezone: America/New_York
