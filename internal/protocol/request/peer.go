package request

import (
	"github.com/remotedram/remotedram/internal/protocol/block"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// These are the operations that only nodes may send.

// Mutation is the new state of one key: a value, or none. It is the one form that a write has inside the cluster.
// The node's handler fills it in, the primary gives it a generation, and the same struct then goes to the followers
// in a [Replicate], to memory, and to the disk.
type Mutation struct {
	Key string
	// Info describes the value. With a zero generation the mutation is a delete, and the rest is ignored.
	Info  kvstore.Info
	Value []byte
}

// IsDelete reports whether the mutation leaves its key with no value.
func (m *Mutation) IsDelete() bool { return m.Info.Generation == kvstore.Generation{} }

// Round says why a primary sends a follower a mutation.
type Round uint8

// The kinds of round.
const (
	RoundWrite    Round = iota // a new write
	RoundBackfill              // a key that a learner lacks
	RoundRepair                // a key in which the replicas may differ
	RoundProbe                 // a repair without the value, which fails unless the follower has it
)

// Replicate gives a follower a mutation.
type Replicate struct {
	Mutation
	// Handle, if not 0, names a reservation on the follower that has the value. The mutation's Value is then empty.
	Handle uint64
	Round  Round
	// Epoch and Sequence are the round's position. A follower refuses a position before the latest that it has seen.
	Epoch, Sequence uint64
	// WriteID names the client's write that made the mutation, so that the follower records its result. It may be zero.
	WriteID WriteID
	Repair  Repair
	// Omitted, if not zero, is the generation of an unreplicated value. The mutation is then a delete in place of that value.
	Omitted kvstore.Generation
	// Priority, if not zero, is that of a block that has been used since its write.
	Priority block.Priority
}

// Repair is what a follower may have to correct beside a key's value. It is zero for an ordinary write.
type Repair struct {
	// Undo is a write that the follower may have applied, and that the primary has not.
	Undo WriteID
	// IsLost says that the key's latest write is lost. Lost is then its generation, or zero if it was a delete.
	IsLost bool
	Lost   kvstore.Generation
}

func (*Replicate) op() op { return opReplicate }

func (r *Replicate) code(c wire.Coder) wire.Coder {
	wire.Enum(&c, &r.Round, RoundProbe)
	c.Uints(&r.Epoch, &r.Sequence, &r.Handle)
	codeWriteID(&c, &r.WriteID)
	if c.Has(r.Repair != Repair{}) {
		codeWriteID(&c, &r.Repair.Undo)
		c.Bool(&r.Repair.IsLost)
		codeGeneration(&c, &r.Repair.Lost)
	}
	codeGeneration(&c, &r.Omitted)
	if c.Has(r.Priority != block.Priority{}) {
		codePriority(&c, &r.Priority)
	}
	codeKey(&c, &r.Key)
	codeInfo(&c, &r.Info)
	c.Require(metaFits(r.Info.Meta))
	wire.Bytes(&c, &r.Value)
	return c
}

// Evict asks a primary to evict about so many bytes of the keys with a prefix.
type Evict struct {
	Prefix string
	Bytes  uint64
	// SharedWith is the node that needs the memory, and so must have copies of the victims. If it is 0, the room is
	// needed under the prefix's quota instead.
	SharedWith uint64
}

func (*Evict) op() op { return opEvict }

func (r *Evict) code(c wire.Coder) wire.Coder {
	codeKey(&c, &r.Prefix)
	c.Uints(&r.Bytes, &r.SharedWith)
	return c
}
