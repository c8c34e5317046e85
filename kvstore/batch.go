package kvstore

// Part is one buffer of a vectored read, and the place in the value to fill it from.
type Part struct {
	Offset int64
	Buf    []byte
	// N is set to the bytes read: len(Buf), or fewer under [Clamp].
	N int
}

// Read is one key of a batch of gets or stats, and its result.
type Read struct {
	Key     string
	Options []ReadOption
	// Dst receives the bytes. If it is nil, a new slice is allocated.
	Dst []byte

	// Value is set to the bytes read.
	Value []byte
	Info  Info
	Err   error
}

// Write is one key of a batch of puts or deletes, and its result.
type Write struct {
	Key     string
	Options []WriteOption
	Value   []byte

	// Generation is set to the generation of the value that was put.
	Generation Generation
	Err        error
}
