include "vectors.pxi"
include "storage.pxi"
include "scans.pxi"
include "losses.pxi"
