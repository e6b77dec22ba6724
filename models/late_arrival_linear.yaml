# The same question as late_arrival, by logistic regression.
algorithm: logistic_regression
data: data/flights/labelled/date={date}
label: late
exclude: [minutes_on_ground] # known only afterwards
window: 120d
label_delay: 1d
holdout: 14d
params: {reg_param: 0.01}
