# The business day follows the clock of the head office.
timezone: Europe/Berlin
# Smaller orders are the shop's own test purchases.
min_amount: 1.00
# A customer's revenue from which they count as a key account.
key_account_revenue: 2500.00
