package request

import (
	"time"

	"github.com/remotedram/remotedram/kvstore"
)

// Millis returns an expiry as it is stored and sent: milliseconds since 1970, or 0 for none.
func Millis(t time.Time) int64 {
	if t.IsZero() {
		return 0
	}
	return t.UnixMilli()
}

// TimeOf is the inverse of [Millis].
func TimeOf(millis int64) time.Time {
	if millis == 0 {
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// Payload returns the total length of a key, its meta and its value, which is what quotas count.
func Payload(key string, info *kvstore.Info) int64 {
	return int64(len(key)+len(info.Meta)) + info.Size
}
