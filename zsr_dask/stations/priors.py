"""The priors and constants of the station effect. docs/method.md gives the reason for each.

A prior is log-normal: a median, and the standard deviation of the logarithm.
"""

from typing import NamedTuple


class Prior(NamedTuple):
    median: float
    deviation: float


# How much sites' levels differ: this share of the readings' standard deviation. With one value for
# each site, it is this share of an amount.
SITE_SPREAD = 0.3
# Each term's variance, as a share of that spread squared, and a factor that all of them share.
VARIANCES = {
    "linear": Prior(0.4, 1.5),
    "smooth": Prior(0.4, 1.5),
    "far": Prior(0.4, 1.5),
    "near": Prior(0.05, 1.5),
    "own": Prior(0.15, 1.2),
    "instrument": Prior(0.03, 1.2),
}
SHARED_FACTOR = Prior(1.0, 1.2)
# For an amount, the prior also has a half-normal factor of this deviation in the terms' summed
# variance. Under log-normal priors alone, the mean of exp(level) would be infinite.
SUMMED_VARIANCE = 1.0
# The smooth term's length, in standard deviations of the descriptors.
LENGTH = Prior(2.0, 0.5)
# The two ranges of position, as shares of the median distance between sites.
FAR_RANGE, NEAR_RANGE = Prior(1.5, 0.8), Prior(0.08, 0.8)
# Each descriptor's relevance, before they are scaled to sum to 1.
RELEVANCE = Prior(1.0, 2.0)
# What one standard deviation more of expected level multiplies a site's own deviation by.
GROWTH = Prior(1.0, 0.25)
# The range over which sites with one description share their own term, in km, and its greatest
# share of the median distance between sites.
OWN_RANGE, OWN_RANGE_SHARE = 0.04, 0.02
# A descriptor that is never negative is taken by its root if its skewness is above this.
SKEWED = 0.5
# A descriptor is followed beyond the measured sites' range by this share of that range.
MARGIN = 0.5
# A ratio of readings to the response counts as this much at least, so that it has a logarithm.
LEAST_RATIO = 0.02
# A level that lies this many robust deviations under the median has a variance of its own.
OUTLYING = 5.0

# The network's slow level, in standard deviations of the readings: its random walk in a year, its
# slope for a year, and a month's own anomaly. Walk and slope both last for this many years.
WALK, SLOPE, ANOMALY = Prior(0.1, 0.7), Prior(0.1, 0.7), Prior(0.15, 0.7)
TREND_YEARS = 10.0
# The deviation of an annual cycle that the response may have left, in the same unit.
LEFT_CYCLE = 0.3
# The deviation of a season that training never saw: from weather alone, and with the network's
# readings. It starts this many days from a time of year that was seen, and grows over this many.
UNSEEN_SEASON, UNSEEN_WITH_READINGS = 1.0, 0.3
SEASON_START, SEASON_DAYS = 10.0, 75.0
# From weather alone, a month's or a year's mean is refused if this share of it is of such seasons.
MOST_UNSEEN = 0.25

# The deviation of a table's bias, and of a tube's mean about a monitor's, both as shares.
BIAS, TUBE_ERROR = 0.25, 0.1
# The least share of a span's passing variance that measuring it leaves.
LEFT_OF_PASSING = 0.03
# A tube this near to a station, in km, hangs at it. One with its name may be further off.
AT_STATION, WITH_ITS_NAME = 0.01, 0.2
# How much likelier measurements of one time must be with errors of their own, to be given those.
CONTRADICTION_ODDS = 20

# The area of applicability. A descriptor matters if it explains this share of how sites differ. A
# site may lie beyond its range by this share of the range. The threshold is this much at least.
MATTERS, BEYOND, LEAST_THRESHOLD = 0.05, 0.25, 0.2
