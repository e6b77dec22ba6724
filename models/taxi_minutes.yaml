# How many minutes will the flight spend taxiing, at both ends together?
algorithm: xgboost
task: regression
data: data/flights/labelled/date={date}
label: minutes_on_ground
exclude: [late] # known only afterwards
window: 60d
label_delay: 1d
holdout: 7d
params: {num_boost_round: 100}
