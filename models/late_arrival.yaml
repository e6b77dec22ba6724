# Will the flight arrive 15 minutes late or more?
algorithm: xgboost
data: data/flights/labelled/date={date}
label: late
exclude: [minutes_on_ground] # known only afterwards
window: 120d
label_delay: 1d
holdout: 14d
params: {max_depth: 4, num_boost_round: 150}
