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
//	        9 the number of keys that overflowed past this bucket (12 bits),
//	          and marks: why a key of this home may be missing from the index (4 bits)
//	       11 version: rises with every change of the bucket (5 bytes)
//	       16 fourteen slots
//
//	slot    0 record address / 8 (5 bytes); 0 if the slot is empty
//	        5 length of the record's sealed part, in units of 32 bytes
//	        6 tag (2 bytes)
//
// A record has one of three forms, so that a small value does not pay for the fields of a large one. All start alike:
//
//	record  0 seal: a checksum of the sealed part, the address, the seed and the incarnation
//	        8 hits: how often the record has been read lately (6 bits); bits for the node's own use (10 bits)
//	       10 flags: the form, which extras the record has, and whether it is pinned
//	       13 the second half of the generation (8 bytes)
//
//	short  11 key length
//	       12 value length
//	       21 key, value, extras
//
//	medium 11 value length (2 bytes)
//	       21 key length (12 bits), and the length of the padding (4 bits)
//	       23 meta length (2 bytes)
//	       25 key, meta, padding, value, extras
//
//	long   11 length of the padding
//	       21 key length (2 bytes)
//	       23 meta length (2 bytes)
//	       25 value length (7 bytes)
//	       32 extras (14 bytes)
//	       46 version: new each time that the record is sealed (8 bytes)
//	       54 key, meta, padding, value
//
// The extras are the first half of the generation (8 bytes), unless that is the node's incarnation, and then the expiry in
// milliseconds since 1970 (6 bytes), if there is one.
//
// To get a key, a client reads its home bucket, finds a slot with the key's tag, and reads the record that the slot
// points to. The bytes of one RDMA read may arrive in any order, and may race with the node's writes. That is why
// buckets and records carry checksums.
//
// A record's sealed part starts at the flags. It includes the value if the record is small, and otherwise ends
// before the value. The seal also marks the record as live: the node sets it after the record enters the index, and
// clears it before the record leaves or moves. So a record with a good seal was its key's current one at some moment
// during the read. A large value is valid if its record still has the same seal and version after the value has been
// read. The seed is random, which ties every checksum to one incarnation of the node.
//
// A bucket's first 16 bytes are its stamp. The node changes a bucket before it moves or frees a record that the bucket
// points to, and changes a key's home before it spills the key. So a reader that finds the same stamp again knows that
// none of this has happened in between.
//
// A reader may be stopped for any length of time. So where it expects a bucket, it may find bytes that a user has
// stored, or a segment that has been rebuilt since its last read. These rules keep it from being misled by either:
//
//   - A segment is zeroed when it leaves the index, before any key changes, and a seal is cleared before its record is
//     freed. So a valid bucket is always current, and no checksum is left behind for a user to read and store again.
//   - A user who does not know the seed can compute no checksum. A user who knows the seed can write all of the node's
//     memory anyway.
//   - A seal is odd and a bucket's checksum is even. So a read that is torn between a record and a later bucket at the
//     same address cannot mistake one for the other.
//   - A split or a merge gives each bucket a later version than those that it was made from. So a bucket that has been
//     rebuilt does not have its old stamp, even if it has the same keys.
package layout

// Version changes whenever these bytes or rules do. A client that does not know a
// node's version sends requests instead of reading.
const Version = 4
