// Package layout defines the bytes of a node's memory that clients read one-sided: the hash index and the records. The
// node (package memtable) writes them and clients (package lookup) read them, with no lock between the two, so a reader
// must validate whatever it reads. This package has only the encodings and the checks. It has no state and no locks.
// [Geometry.Valid] and [Geometry.Fits] accept any bytes. Integers are little-endian.
//
// Records fill a node's memory from below, and the index grows down from the top. The index can also shrink, and
// records then use the memory that it has left.
//
//	0                                                        Size
//	| records ...            | segment 2 | segment 1 | segment 0 |
//
// A segment has 128 buckets. A key's hash selects a segment (by linear hashing), a home bucket in that segment, and a
// tag. If its home is full, a key overflows to the next bucket of the same segment that has room. It keeps its slot
// until the segment splits or merges. The fields, by byte offset:
//
//	bucket  0 checksum of bytes 8..127, the bucket's address and the seed
//	        8 depth: the number of hash bits that select this segment
//	        9 marks: why a key of this home may be missing from the index
//	       10 the number of keys that overflowed past this bucket (2 bytes)
//	       12 departures: rises when a key of this home is spilled to the disk,
//	          and when the segment merges (4 bytes)
//	       16 seven slots
//
//	slot    0 version: counts up from a secret random number; 0 if the slot is empty
//	        8 record address / 16 (5 bytes); 0 while the record moves
//	       13 length of the record's sealed part, in units of 32 bytes
//	       14 tag (2 bytes)
//
//	record  0 seal: a checksum of the sealed part, the address and the seed
//	        8 hits: how often the record has been read lately
//	        9 bits for the node's own use (3 bytes)
//	       12 generation (16 bytes)
//	       28 value length (6 bytes)
//	       34 key length (2 bytes)
//	       36 meta length (2 bytes)
//	       38 length of the padding before the value
//	       39 kind
//	       40 expiry in milliseconds since 1970, or 0 (47 bits); pinned (1 bit)
//	       46 key, meta, padding, value
//
// To get a key, a client reads its home bucket, finds a slot with the key's tag, and reads the record that the slot
// points to. The bytes of one RDMA read may arrive in any order, and may race with the node's writes. That is why
// buckets and records carry checksums.
//
// A record's sealed part starts at the generation. It includes the value if the record is small, and otherwise ends
// before the value. The seal also marks the record as live: the node sets it after the record enters the index, and
// clears it before the record leaves or moves. So a record with a good seal was its key's current one at some moment
// during the read. A large value is valid if its slot still has the same version after the value has been read. The
// seed is random, which ties every checksum to one incarnation of the node.
//
// A reader may be stopped for any length of time. So where it expects a bucket, it may find bytes that a user has
// stored, or a segment that has been rebuilt since its last read. These rules keep it from being misled by either:
//
//   - A segment is zeroed when it leaves the index, before any key changes. So a valid bucket is always current, and no
//     checksum or version is left behind for a user to read and store again.
//   - A user who does not know the seed can compute no checksum and guess no version. A user who knows the seed can
//     write all of the node's memory anyway.
//   - A seal is odd and a bucket's checksum is even. So a read that is torn between a record and a later bucket at the
//     same address cannot mistake one for the other.
//   - A split keeps a home's departures, and a merge raises them. So if a home has the same depth and departures as
//     before, it has not been rebuilt in between.
package layout

// Version changes whenever these bytes or rules do. A client that does not know a
// node's version sends requests instead of reading.
const Version = 3
