package request

import (
	"encoding/binary"

	"github.com/remotedram/remotedram/internal/protocol/wire"
)

// PutMany stores many short values, with no options. Like [GetMany] it is a shortcut. It serves a node that has no backup,
// disk or quota to consider, and the node leaves any other key to a [Put] in the same attempt.
//
// Its reply's Data has a generation for each key, in order. A zero one says that the key has been left, and so have the keys
// past the last.
type PutMany struct {
	// Attempt is that of all the puts, apart from their indexes. Its Number is 0.
	Attempt Attempt
	// Keys is made by [AppendKey], and Values by [AppendValue].
	Keys, Values []byte
}

func (*PutMany) op() op { return opPutMany }

func (r *PutMany) code(c wire.Coder) wire.Coder {
	codeAttempt(&c, &r.Attempt)
	c.Require(r.Attempt.Number == 0 && r.Attempt.Lane != 0)
	wire.Bytes(&c, &r.Keys)
	wire.Bytes(&c, &r.Values)
	return c
}

// AppendValue adds a value of at most [MaxShortValue] bytes to a [PutMany], with its write's index in the call.
func AppendValue(values []byte, index uint32, value []byte) []byte {
	values = binary.LittleEndian.AppendUint16(values, uint16(index))
	values = binary.LittleEndian.AppendUint16(values, uint16(len(value)))
	return append(values, value...)
}

// CutValue returns the first value of a [PutMany] with its index, and the rest.
func CutValue(values []byte) (index uint32, value, rest []byte, err error) {
	if len(values) < 4 {
		return 0, nil, nil, wire.ErrMalformed
	}
	index = uint32(binary.LittleEndian.Uint16(values))
	end := 4 + int(binary.LittleEndian.Uint16(values[2:]))
	if index >= MaxWritesPerCall || end > len(values) || end-4 > MaxShortValue {
		return 0, nil, nil, wire.ErrMalformed
	}
	return index, values[4:end], values[end:], nil
}
