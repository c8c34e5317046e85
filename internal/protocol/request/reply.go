package request

import (
	"math"

	"github.com/remotedram/remotedram/internal/protocol/compat"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// Reply answers one request. Each request's comment says which fields its reply sets. If Err is set, no other field
// is sent. The slices of a decoded reply point into its frame.
type Reply struct {
	Err  error
	Info kvstore.Info
	// Data is the bytes of a value, or the entries of a listing.
	Data []byte
	// Addr is where a reservation, a window or a pinned range starts in the node's memory. It is 0 if the request
	// has made none.
	Addr uint64
	// Relayed says that a new reservation is passed on to the backups as it is filled.
	Relayed bool
	// EndedCompound says that a write has replaced or deleted a compound value, whose hidden keys may now be garbage.
	EndedCompound bool
	// ReplyID, if not 0, says that this is no reply yet. The frame is still waiting, and a [Collect] gets its replies.
	ReplyID uint64
	// Next is where a listing goes on, and Served is the set of partitions that the listing covers.
	Next   string
	Served []byte
	// Backed says that buckets may have further keys for the listing, which the scope [BucketKeys] lists.
	Backed bool
	// MapVersion is the version of the node's map, and SavedChanges counts the changes that its data folder has had.
	MapVersion, SavedChanges uint64
}

// Append adds the reply to a frame.
func (r *Reply) Append(frame []byte, v compat.Version) []byte {
	c := wire.NewEncoder(frame, math.MaxInt)
	c.Protocol = v
	r.code(&c)
	return c.Buffer()
}

// Decode reads the first reply of a frame, and returns the rest of the frame.
func (r *Reply) Decode(frame []byte, v compat.Version) ([]byte, error) {
	*r = Reply{}
	c := wire.NewDecoder(frame)
	c.Protocol = v
	r.code(&c)
	return c.Rest()
}

func (r *Reply) code(c *wire.Coder) {
	codeError(c, &r.Err)
	if r.Err != nil {
		return
	}
	codeInfo(c, &r.Info)
	if c.Has(r.Addr|r.ReplyID|r.MapVersion|r.SavedChanges != 0 || r.Relayed || r.EndedCompound || r.Backed || r.Next != "" || len(r.Served) > 0) {
		c.Uints(&r.Addr, &r.ReplyID, &r.MapVersion, &r.SavedChanges)
		c.Bool(&r.Relayed)
		c.Bool(&r.EndedCompound)
		c.Bool(&r.Backed)
		wire.Bytes(c, &r.Next)
		wire.Bytes(c, &r.Served)
	}
	wire.Bytes(c, &r.Data)
}

// AppendEntry adds an entry to a listing's Data. The entry takes at most [Overhead] bytes.
func AppendEntry(data []byte, e *kvstore.Entry) []byte {
	c := wire.NewEncoder(data, math.MaxInt)
	codeEntry(&c, e)
	return c.Buffer()
}

// DecodeEntry reads the first entry of a listing's Data, and returns the rest of it.
func DecodeEntry(data []byte, e *kvstore.Entry) ([]byte, error) {
	c := wire.NewDecoder(data)
	codeEntry(&c, e)
	return c.Rest()
}

func codeEntry(c *wire.Coder, e *kvstore.Entry) {
	wire.Bytes(c, &e.Key)
	c.Bool(&e.IsPrefix)
	codeInfo(c, &e.Info)
}
