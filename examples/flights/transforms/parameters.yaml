# Minutes after which an arrival counts as late.
late_after: 15
# Miles per hour above which a wind reading cannot be right.
max_wind_speed: 150
