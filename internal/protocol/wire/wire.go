// Package wire encodes the requests and replies that every path carries.
//
// A frame is one or more requests, back to back. Its reply frame answers the
// first of them, in order: at least one, and as many as fit. The node has not
// run the others, so the client sends them again. Integers are varints, and
// byte strings follow their length. The decoders accept any bytes.
package wire

import (
	"errors"
	"fmt"

	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// Version changes whenever frames do.
const Version = 5

// Overhead is the most that one request or reply takes beyond its Data, but for
// a query and its reply, which take up to three times as much.
const Overhead = 8 << 10

// MaxWatches bounds those of one session.
const MaxWatches = 1 << 14

// ErrMalformed is bytes that no correct peer sends. It ends the session.
var ErrMalformed = errors.New("malformed frame")

// Op is a kind of request.
type Op uint8

// The ops, with the fields of [Request] that each uses.
const (
	OpGet     Op = iota + 1 // Key, Read, Want, Handle, Size (the most bytes wanted), Inline, Cargo
	OpPut                   // Key, Write, Data, Stamp
	OpDelete                // Key, Write, Stamp
	OpReserve               // Key, Write, Handle, Size, Anyway
	OpGrow                  // Handle, Size
	OpCommit                // Handle, Size, Anyway, Stamp
	OpRelease               // Handle
	OpRead                  // Handle, Offset, Size, Cargo
	OpWrite                 // Handle, Offset; Data, or Size and Cargo
	OpList                  // Query
	OpCollect               // Handle, a reply's Ticket. It is alone in its frame, and gets the answer of the frame that had that reply
	OpFollow                // Key, Write's Generation, Meta and Pinned, Expires, Round, Epoch, Sequence, Stamp, Repair; Data, or Handle and Size
	OpTouch                 // Data: the hashes of keys that the client has read by itself, 8 bytes each
	OpFlush                 // Its reply's Addr is the version of the node's map, and its Size the changes that the data folder has had
	OpEvict                 // Size; Key, a prefix; Handle, a node that must have the victims, or 0
	OpAttach                // Key, the name of a window; Handle, Size
	OpResolve               // Key, Stamp. It gets the write's generation, or ErrNotFound if no earlier attempt was or will be applied
)

// Round says why a primary sends a follower a key's state.
type Round uint8

// The kinds of round.
const (
	RoundWrite    Round = iota
	RoundBackfill       // of a key that a learner lacks
	RoundRepair         // of a key in which the replicas may differ
	RoundProbe          // a repair without the value, which fails unless the follower has it
)

// Want says what a get asks for besides the value's description.
type Want uint8

// What a get can ask for.
const (
	WantInfo  Want = iota
	WantBytes      // in the reply if they are at most Inline, or else pinned
	WantPin        // for a stream
	WantView       // a pin that the client reads in place
)

// Request is one operation. Its slices point into the frame it was decoded from.
type Request struct {
	Op    Op
	Want  Want
	Key   string
	Read  request.ReadOptions
	Write request.WriteOptions
	Query kvstore.Query
	// Handle names a pin or reservation. The client chooses it, so that it can
	// release one whose reply it never saw.
	Handle               uint64
	Offset, Size, Inline uint64
	Data                 []byte
	// AllowNonPrimary is for a node that is not the key's primary: it reserves all the same, or passes the commit on.
	AllowNonPrimary bool
	// Bulk has the bytes of a read or write travel beside the frame, in which it is alone. For a get the node chooses.
	Bulk            bool
	Round           Round
	Epoch, Sequence uint64
	// Expires is as [request.Millis] returns it.
	Expires int64
	Attempt request.Attempt
	// Repair is nil for most updates.
	Repair *Repair
}

// Repair is what a follower may have to correct beside a key's value.
type Repair struct {
	// Undo is a write that the follower may have applied, and that the primary has not.
	Undo request.WriteID
	// IsLost says that the key's latest write is lost. Lost is then its generation, or zero if it was a delete.
	IsLost bool
	Lost   kvstore.Generation
}

// MaxWritesPerCall bounds the writes of one call on a lane.
const MaxWritesPerCall = 1024

// Reply answers a request. Its slices point into the frame it was decoded from.
type Reply struct {
	Err  error
	Info kvstore.Info
	// Addr is where a reserved value, or the range that a get has pinned, starts. It is 0 if nothing is held.
	Addr uint64
	// ReplyID, if set, says that this is no reply yet: the frame's answer is to be collected.
	ReplyID uint64
	// Next is where a listing goes on, and Served the set of partitions that it covers.
	Next   string
	Served []byte
	// Data is bytes of a value, or a listing's entries.
	Data []byte
}

// maxExpiry is thousands of years away.
const maxExpiry = 1 << 47

// maxBound lets a range start just after the longest key.
const maxBound = kvstore.MaxKeySize + 1

// Check refuses a request with a part that is past its limit.
func (r *Request) Check() error {
	q := &r.Query
	switch {
	case len(r.Key) > kvstore.MaxKeySize:
		return tooLarge("a key", len(r.Key), kvstore.MaxKeySize)
	case len(r.Write.Meta) > kvstore.MaxMetaSize:
		return tooLarge("meta", len(r.Write.Meta), kvstore.MaxMetaSize)
	case r.Write.TTL < 0:
		return fmt.Errorf("%w: a TTL must be above 0", kvstore.ErrOutOfRange)
	case r.Read.Hold < 0 || r.Read.Hold > kvstore.MaxHold:
		return fmt.Errorf("%w: a hold of %v is not between 0 and %v", kvstore.ErrOutOfRange, r.Read.Hold, kvstore.MaxHold)
	}
	if n := max(len(q.Prefix), len(q.Start), len(q.End), len(q.Delimiter)); n > maxBound {
		return tooLarge("a prefix, bound or delimiter", n, maxBound)
	}
	return nil
}

func tooLarge(what string, size, limit int) error {
	return fmt.Errorf("%w: %s of %d bytes; the limit is %d", kvstore.ErrTooLarge, what, size, limit)
}

// MaxSize returns at least the length of the request's encoding.
func (r *Request) MaxSize() int {
	const fixed = 256
	q := &r.Query
	return fixed + len(r.Key) + len(r.Write.Meta) + len(r.Data) + len(q.Prefix) + len(q.Start) + len(q.End) + len(q.Delimiter)
}

// Append adds the request to a frame.
func (r *Request) Append(frame []byte) []byte {
	c := coder{buf: frame}
	r.code(&c)
	return c.buf
}

// Decode reads the first request of a frame and returns the rest.
func (r *Request) Decode(frame []byte) ([]byte, error) {
	*r = Request{}
	c := coder{buf: frame, decoding: true}
	r.code(&c)
	c.require(r.Check() == nil)
	return c.rest()
}

func (r *Request) code(c *coder) {
	codeEnum(c, &r.Op, OpResolve)
	if c.has(r.AllowNonPrimary || r.Bulk) {
		c.bool(&r.AllowNonPrimary)
		c.bool(&r.Bulk)
	}
	switch r.Op {
	case OpGet:
		c.string(&r.Key)
		if c.has(r.Read != request.ReadOptions{}) {
			codeReadPlan(c, &r.Read)
		}
		codeEnum(c, &r.Want, WantView)
		c.uints(&r.Handle, &r.Size, &r.Inline)
	case OpFollow:
		codeEnum(c, &r.Round, RoundProbe)
		c.uints(&r.Epoch, &r.Sequence)
		codeInt(c, &r.Expires)
		c.require(r.Expires >= 0 && r.Expires < maxExpiry)
		if c.has(r.Repair != nil) {
			codeRepair(c, &r.Repair)
		}
		fallthrough
	case OpPut, OpDelete, OpReserve, OpResolve:
		codeStamp(c, &r.Attempt)
		c.string(&r.Key)
		if c.has(!r.Write.IsZero()) {
			codeWritePlan(c, &r.Write)
		}
		c.uints(&r.Handle, &r.Size)
		c.bytes(&r.Data)
	case OpCommit:
		codeStamp(c, &r.Attempt)
		c.uints(&r.Handle, &r.Size)
	case OpGrow, OpRelease, OpRead, OpWrite, OpCollect, OpTouch, OpFlush:
		c.uints(&r.Handle, &r.Offset, &r.Size)
		c.bytes(&r.Data)
	case OpEvict, OpAttach:
		c.string(&r.Key)
		c.uints(&r.Handle, &r.Size)
	case OpList:
		for _, s := range []*string{&r.Query.Prefix, &r.Query.Start, &r.Query.End, &r.Query.Delimiter} {
			c.string(s)
		}
		codeInt(c, &r.Query.Limit)
	default:
		c.require(false)
	}
}

func codeWriteID(c *coder, id *request.WriteID) {
	c.fixed(&id.Lane)
	id.Call = c.uint(id.Call)
	index := c.uint(uint64(id.Index))
	c.require(index < MaxWritesPerCall)
	id.Index = uint32(index)
}

func codeStamp(c *coder, stamp *request.Attempt) {
	codeWriteID(c, &stamp.WriteID)
	stamp.Number = uint32(c.uint(uint64(stamp.Number)))
	stamp.MapVersion = c.uint(stamp.MapVersion)
}

func codeRepair(c *coder, repair **Repair) {
	if c.decoding {
		*repair = new(Repair)
	}
	r := *repair
	codeWriteID(c, &r.Undo)
	c.bool(&r.IsLost)
	c.generation(&r.Lost)
}

func codeReadPlan(c *coder, p *request.ReadOptions) {
	codeEnum(c, &p.Extent, request.ExtentSuffix)
	codeInt(c, &p.Offset)
	codeInt(c, &p.Length)
	c.bool(&p.Clamp)
	c.bool(&p.MustMatch)
	c.generation(&p.Match)
	c.generation(&p.NoneMatch)
	codeInt(c, &p.Hold)
	c.bool(&p.RequireNonEvictable)
	c.bool(&p.MemoryOnly)
}

func codeWritePlan(c *coder, p *request.WriteOptions) {
	codeEnum(c, &p.Condition, request.ConditionGeneration)
	c.generation(&p.Generation)
	c.bytes(&p.Meta)
	codeInt(c, &p.TTL)
	c.bool(&p.Pinned)
	c.bool(&p.RequireNonEvictable)
}

// Append adds the reply to a frame.
func (r *Reply) Append(frame []byte) []byte {
	c := coder{buf: frame}
	r.code(&c)
	return c.buf
}

// Decode reads the first reply of a frame and returns the rest.
func (r *Reply) Decode(frame []byte) ([]byte, error) {
	*r = Reply{}
	c := coder{buf: frame, decoding: true}
	r.code(&c)
	return c.rest()
}

func (r *Reply) code(c *coder) {
	if codeError(c, &r.Err); r.Err == nil {
		codeInfo(c, &r.Info)
		if c.has(r.Addr != 0 || r.ReplyID != 0 || r.Next != "" || len(r.Served) > 0) {
			c.uints(&r.Addr, &r.ReplyID)
			c.string(&r.Next)
			c.bytes(&r.Served)
		}
		c.bytes(&r.Data)
	}
}

func codeInfo(c *coder, info *kvstore.Info) {
	codeInt(c, &info.Size)
	c.generation(&info.Generation)
	if c.require(info.Size >= 0); !c.has(len(info.Meta) > 0 || !info.Expires.IsZero() || info.Pinned) {
		return
	}
	c.bytes(&info.Meta)
	expires := request.Millis(info.Expires)
	if codeInt(c, &expires); c.decoding {
		info.Expires = request.TimeOf(expires)
	}
	c.bool(&info.Pinned)
	c.require(expires >= 0 && expires < maxExpiry)
}

// AppendEntry adds an entry to a listing's Data, taking at most [Overhead] bytes.
func AppendEntry(data []byte, e *kvstore.Entry) []byte {
	c := coder{buf: data}
	codeEntry(&c, e)
	return c.buf
}

// DecodeEntry reads the first entry of a listing's Data and returns the rest.
func DecodeEntry(data []byte, e *kvstore.Entry) ([]byte, error) {
	c := coder{buf: data, decoding: true}
	codeEntry(&c, e)
	return c.rest()
}

func codeEntry(c *coder, e *kvstore.Entry) {
	c.string(&e.Key)
	c.bool(&e.IsPrefix)
	codeInfo(c, &e.Info)
}
