//go:build planted

package planted

import "os"

var chosen = os.Getenv("RDRAM_TEST_PLANTED")

var (
	// NoValidation has a client believe the records that it reads.
	NoValidation = chosen == "no-validation"
	// NoLeaseCheck has a one-sided read count although its lease has ended.
	NoLeaseCheck = chosen == "no-lease-check"
	// EarlyAck has a primary acknowledge a write that its backups may lack.
	EarlyAck = chosen == "early-ack"
	// OldEpoch has a replica take writes from a deposed primary.
	OldEpoch = chosen == "old-epoch"
	// EarlyDrop has a node drop its copy of a partition as soon as it is no replica.
	EarlyDrop = chosen == "early-drop"
	// TrustAnyCopy has a restarted node's copy count as current, with no comparison.
	TrustAnyCopy = chosen == "trust-any-copy"
	// NoLoneSync has a partition's only replica acknowledge writes before it has synced them.
	NoLoneSync = chosen == "no-lone-sync"
	// NoResults has a primary forget that it has applied a write.
	NoResults = chosen == "no-results"
)
