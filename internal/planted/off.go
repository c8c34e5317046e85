//go:build !planted

package planted

// The bugs, none of which this build has.
const (
	NoValidation = false
	NoLeaseCheck = false
	EarlyAck     = false
	OldEpoch     = false
	EarlyDrop    = false
	TrustAnyCopy = false
	NoLoneSync   = false
	NoResults    = false
)
