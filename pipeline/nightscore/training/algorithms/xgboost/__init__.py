"""XGBoost training, in this process or on Spark."""
