package request

import (
	"encoding/binary"

	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// GetMany reads the whole values of many keys, with no options. It is a shortcut for short values that are in memory, and costs
// both ends a third of what a [Get] for each key does. The node leaves any other key to such a Get.
//
// Its reply's Data has an [Answer] for each key, in order. The keys past the last answer are left too.
type GetMany struct {
	// Keys is made by [AppendKey].
	Keys []byte
}

func (*GetMany) op() op { return opGetMany }

func (r *GetMany) code(c wire.Coder) wire.Coder {
	wire.Bytes(&c, &r.Keys)
	return c
}

// MaxShortValue is the longest value that a [GetMany] returns or a [PutMany] stores.
const MaxShortValue = 16 << 10

// AppendKey adds a key, whose owner is no longer than [kvstore.MaxKeySize], to a [GetMany] or a [PutMany].
func AppendKey(keys []byte, key string) []byte {
	return append(binary.LittleEndian.AppendUint16(keys, uint16(len(key))), key...)
}

// CutKey returns the first of such keys, and the rest. It takes a string so that one copy serves all keys.
func CutKey(keys string) (key, rest string, err error) {
	if len(keys) < 2 {
		return "", "", wire.ErrMalformed
	}
	end := 2 + (int(keys[0]) | int(keys[1])<<8)
	if end > len(keys) || end-2 > kvstore.MaxKeySize && !isLongHiddenKey(keys[2:end]) {
		return "", "", wire.ErrMalformed
	}
	return keys[2:end], keys[end:], nil
}

// Answer says what a [GetMany] has found for one key. It is the first byte of that key's part of the reply.
type Answer uint8

// The answers.
const (
	// AskAgain leaves the key to a [Get].
	AskAgain Answer = iota
	Missing
	// Found is followed by the value's length (2 bytes), its generation and its bytes.
	Found
	// foundWithExtras is followed by the value's whole description and its bytes.
	foundWithExtras
)

// foundHeader is the length of an answer [Found] without its value.
const foundHeader = 1 + 2 + len(kvstore.Generation{})

// AppendFound adds the answer for a value of at most [MaxShortValue] bytes. It takes at most [Overhead] bytes beside those.
func AppendFound(data []byte, info *kvstore.Info, value []byte) []byte {
	if len(info.Meta) > 0 || !info.Expires.IsZero() || info.Pinned {
		c := wire.NewEncoder(append(data, byte(foundWithExtras)), len(data)+Overhead)
		codeInfo(&c, info)
		return append(c.Buffer(), value...)
	}
	data = binary.LittleEndian.AppendUint16(append(data, byte(Found)), uint16(len(value)))
	return append(append(data, info.Generation[:]...), value...)
}

// CutAnswer reads the first answer of data, which is not empty. If that is [Found], it sets info and returns the value, both of
// which point into data.
func CutAnswer(data []byte, info *kvstore.Info) (_ Answer, value, rest []byte, err error) {
	switch answer := Answer(data[0]); {
	case answer == AskAgain || answer == Missing:
		return answer, nil, data[1:], nil
	case answer == Found && len(data) >= foundHeader:
		*info = kvstore.Info{Size: int64(binary.LittleEndian.Uint16(data[1:])), Generation: kvstore.Generation(data[3:])}
		rest = data[foundHeader:]
	case answer == foundWithExtras:
		*info = kvstore.Info{}
		c := wire.NewDecoder(data[1:])
		codeInfo(&c, info)
		rest, err = c.Rest()
	default:
		err = wire.ErrMalformed
	}
	if err != nil || info.Size > int64(len(rest)) {
		return AskAgain, nil, nil, wire.ErrMalformed
	}
	return Found, rest[:info.Size], rest[info.Size:], nil
}
