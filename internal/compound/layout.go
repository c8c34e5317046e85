package compound

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// maxPieces bounds the pieces of one value, and so its layout to 16 MiB.
const maxPieces = 1 << 21

var errTooManyPieces = fmt.Errorf("%w: a value has at most %d pieces", kvstore.ErrTooLarge, maxPieces)

// ErrPieceGone says that a piece or a page has no value. Its value has been replaced or evicted, or has lost a part.
var ErrPieceGone = fmt.Errorf("%w: a part of the value is gone", kvstore.ErrDataLost)

// Layout says which pieces have a value's bytes. All but the last have PieceSize bytes.
type Layout struct {
	Size, PieceSize int64
	// ID is that of the value's writer, and Numbers has the rest of each piece's name.
	ID      hidden.ID
	Numbers []uint64
}

func (l *Layout) code(c *wire.Coder) {
	wire.Int(c, &l.Size)
	wire.Int(c, &l.PieceSize)
	c.Array(l.ID[:])
	codeSlice(c, &l.Numbers, c.Fixed)
	c.Require(l.Size >= 0 && l.PieceSize > 0 && int64(len(l.Numbers)) == piecesIn(l.Size, l.PieceSize))
}

// codeSlice codes the length of a slice, and then each element, which must take at least one byte.
func codeSlice[T any](c *wire.Coder, slice *[]T, code func(*T)) {
	count := c.Uint(uint64(len(*slice)))
	if c.Decoding() {
		c.Require(count <= uint64(len(c.Buffer())))
		if c.Failed() || count == 0 {
			return
		}
		*slice = make([]T, count)
	}
	for i := range *slice {
		code(&(*slice)[i])
	}
}

// piecesIn returns how many pieces a value has.
func piecesIn(size, pieceSize int64) int64 {
	if size == 0 {
		return 0
	}
	return (size-1)/pieceSize + 1
}

// name returns the name of a piece.
func (l *Layout) name(piece int) hidden.Name {
	return hidden.Name{Kind: hidden.Piece, ID: l.ID, Number: l.Numbers[piece]}
}

// Keys returns the keys of all pieces.
func (l *Layout) Keys(owner string) []string {
	keys := make([]string, len(l.Numbers))
	for i := range keys {
		keys[i] = l.name(i).Key(owner)
	}
	return keys
}

// AppendReads appends a read of each piece that has any of the parts' bytes. The parts must lie within the value. how has
// the options and the type of memory for those reads.
func (l *Layout) AppendReads(reads []Read, owner string, parts []kvstore.Part, how Read) []Read {
	readOfPiece := map[int64]int{}
	for _, part := range parts {
		for offset, rest := part.Offset, part.Buf; len(rest) > 0; {
			piece, within := offset/l.PieceSize, offset%l.PieceSize
			n := min(int64(len(rest)), l.PieceSize-within)
			i, known := readOfPiece[piece]
			if !known {
				i, readOfPiece[piece] = len(reads), len(reads)
				how.Key = l.name(int(piece)).Key(owner)
				reads = append(reads, how)
			}
			reads[i].Parts = append(reads[i].Parts, kvstore.Part{Offset: within, Buf: rest[:n]})
			offset, rest = offset+n, rest[n:]
		}
	}
	return reads
}

// AppendStats appends a stat of each piece, with options that may hold it.
func (l *Layout) AppendStats(reads []Read, owner string, options request.ReadOptions) []Read {
	for _, key := range l.Keys(owner) {
		reads = append(reads, Read{Key: key, Options: options, InfoOnly: true})
	}
	return reads
}

// ReadPieces is [Store.Read] for pieces and pages. It gives [ErrPieceGone] to those that are missing, since it is not their
// value that is not found.
func ReadPieces(ctx context.Context, s Store, reads []Read) (first error) {
	if err := s.Read(ctx, reads); err == nil {
		return nil
	}
	for i := range reads {
		r := &reads[i]
		if errors.Is(r.Err, kvstore.ErrNotFound) || errors.Is(r.Err, kvstore.ErrOutOfRange) {
			r.Err = ErrPieceGone
		}
		if first == nil {
			first = r.Err
		}
	}
	return first
}

// cut returns the buffers of each piece of the value that parts make up, and that value's size.
func cut(parts [][]byte, pieceSize int64) (pieces [][][]byte, size int64) {
	for _, rest := range parts {
		for len(rest) > 0 {
			if size%pieceSize == 0 {
				pieces = append(pieces, nil)
			}
			n := min(int64(len(rest)), pieceSize-size%pieceSize)
			last := &pieces[len(pieces)-1]
			*last = append(*last, rest[:n])
			size, rest = size+n, rest[n:]
		}
	}
	return pieces, size
}

// SizeOf returns the length of the value that parts make up.
func SizeOf(parts [][]byte) (size int64) {
	for _, part := range parts {
		size += int64(len(part))
	}
	return size
}

// storedFormat is the first byte of a manifest, a head and a page.
const storedFormat = 1

// encode returns the stored form of what code describes.
func encode(code func(*wire.Coder)) []byte {
	c := wire.NewEncoder([]byte{storedFormat}, math.MaxInt)
	code(&c)
	return c.Buffer()
}

// decode is the inverse of encode. what names the stored thing in an error.
func decode(stored []byte, what string, code func(*wire.Coder)) error {
	if len(stored) > 0 && stored[0] > storedFormat {
		return fmt.Errorf("%w: %s has format %d, and this version of remotedram reads up to %d; upgrade it",
			errors.ErrUnsupported, what, stored[0], storedFormat)
	}
	c := wire.NewDecoder(stored)
	c.Require(c.Uint(0) == storedFormat)
	code(&c)
	if rest, err := c.Rest(); err != nil || len(rest) > 0 {
		return fmt.Errorf("%w: %s is malformed", kvstore.ErrDataLost, what)
	}
	return nil
}
