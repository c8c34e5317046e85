// Package layout defines the bytes that clients read remotely: the hash index
// and the records. It holds pure functions, shared by node and client, and its
// decoders accept any bytes. Integers are little-endian.
//
// Records fill a node's space from below and the index grows down from the
// top. The index also shrinks, and records then use the memory that it has left.
//
//	0                                                        Size
//	| records ...            | segment 2 | segment 1 | segment 0 |
//
// A segment is 128 buckets. A key's hash picks a segment (by linear hashing),
// a home bucket in it, and a tag. A key whose home is full goes to the next
// bucket of the same segment, and stays in its slot until the segment splits
// or merges.
//
//	bucket  0 checksum, of bytes 8..127, the bucket's address and the seed
//	        8 depth: how many bits of the hash its segment stands for
//	        9 marks: why a key of this home may be missing from the index
//	       10 how many keys went past this bucket because it was full (2 bytes)
//	       12 departures: rises when a key of this home leaves for the disk, and
//	          when the segment merges (4 bytes)
//	       16 seven slots
//
//	slot    0 version: counts up from a secret random number; 0 if the slot is empty
//	        8 record address / 16 (5 bytes); 0 while the record moves
//	       13 length of the record's sealed part, in units of 32 bytes
//	       14 tag (2 bytes)
//
//	record  0 seal: a checksum of the sealed part, the address and the seed
//	        8 hits: how often it has lately been read
//	        9 the node's own notes (3 bytes)
//	       12 generation (16 bytes)
//	       28 value length (6 bytes)
//	       34 key length (2 bytes)
//	       36 meta length (2 bytes)
//	       38 padding before the value
//	       39 kind
//	       40 expiry in milliseconds since 1970, or 0 (47 bits); pinned (1 bit)
//	       46 key, meta, padding, value
//
// The sealed part starts at the generation, and has the value only of a small
// record. The seal is also the live mark: it is set after the record enters the
// index and cleared before it leaves or moves. So a record with a good seal was
// its key's current one at some moment of the read, in whatever order the
// bytes arrived. The seed is random, which ties every checksum to one incarnation.
//
// A reader may be stopped for any time, so where it expects a bucket it may find
// bytes that a user chose, or a segment that has been rebuilt since its last read.
// These rules keep it from believing either:
//
//   - A segment is zeroed when it leaves the index, before any key changes. So a
//     valid bucket is always current, and no checksum or version is left behind
//     for a user to read and store again.
//   - A user who does not know the seed can compute no checksum and guess no
//     version. One who knows it can write all of the node's memory anyway.
//   - A seal is odd and a bucket's checksum is even. So a read that is torn
//     between a record and later bytes cannot take the one for the other.
//   - A split keeps a home's departures and a merge raises them. So a home with
//     the same depth and departures as before has not been rebuilt in between.
package layout

// Version changes whenever these bytes or rules do. A client that does not know a
// node's version sends requests instead of reading.
const Version = 3
