package kvstore

import (
	"encoding/hex"
	"fmt"
)

// Generation names one write. It is opaque: compare it with == and store it,
// but do not expect it to be ordered. The zero Generation matches no value.
type Generation [16]byte

// String returns the generation as 32 hexadecimal digits.
func (g Generation) String() string { return hex.EncodeToString(g[:]) }

// MarshalText returns the same text as [Generation.String].
func (g Generation) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, g[:]), nil }

// UnmarshalText parses the text that [Generation.String] returns.
func (g *Generation) UnmarshalText(text []byte) error {
	raw, err := hex.AppendDecode(nil, text)
	if err != nil || len(raw) != len(g) {
		return fmt.Errorf("generation %q is not %d hexadecimal digits", text, 2*len(g))
	}
	copy(g[:], raw)
	return nil
}
