// Package versions changes many keys at once, and reads them as of one moment.
//
// A name has versions, numbered from 1, and each version has keys of its own. A [Transaction] stages changes to the latest
// version, and commits them together as the next, or loses to a concurrent commit with [kvstore.ErrConflict]. A [Snapshot]
// reads one version, and sees just that until it is closed, even if the version is dropped meanwhile. Versions share the
// values that they have in common. A name keeps its last three versions unless it is told otherwise, and all that have a tag.
//
// A name is itself a key of the store, and so has that key's tokens and quotas. A listing shows it as one entry, and
// deleting it deletes all its versions. The keys inside a version are seen only through this package.
//
// Snapshots and transactions have the read methods of a client, and transactions its write methods too. So package chunk
// opens arrays in either.
//
// # Implementation
//
// Package compound has the stored forms and the protocols. This package keeps a transaction's changes in memory, and applies
// the options of reads and writes. Transaction.calls is held during calls to the nodes, and comes before staging.mu, a leaf.
package versions
