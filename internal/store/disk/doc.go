// Package disk is a node's data folder: Pebble for the keys, their meta and small values, and a checksummed file for each
// large value, so that Pebble's compactions never rewrite one. docs/format.md describes its bytes.
//
// # Invariants
//
//   - A commit is whole or absent after a crash, and is durable once it has returned.
//   - A value's file is synced before the entry that names it, and removed only after that entry is gone.
//   - Bytes that do not match their checksum are [ErrDamaged], and are never returned.
//   - After the first failure that is not a lack of space, nothing more is written.
//
// # Locks
//
// The caller runs one commit at a time, and one write of intents at a time. Reads and [Disk.SyncNotes] may run beside
// them. Each activity has a lock for its own fields. It is not held during I/O, or while another lock is taken.
//
// # Files
//
//	disk.go      opening and closing, and the checks for lost commits
//	folder.go    the folder's label, lock and permissions
//	commit.go    writing a batch
//	read.go      reading entries, values and notes
//	entry.go     Pebble's keys, and the encoding of an entry
//	files.go     the files of large values
//	intents.go   the files of intents
//	guard.go     keeping I/O errors away from Pebble
//	activity.go  noticing a disk that hangs
package disk
