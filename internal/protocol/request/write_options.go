package request

import (
	"time"

	"github.com/remotedram/remotedram/internal/base/option"
	"github.com/remotedram/remotedram/kvstore"
)

// Condition says what a [WriteOptions] demands of the key.
type Condition uint8

// The conditions, named after the options that choose them.
const (
	ConditionNone Condition = iota
	ConditionAbsent
	ConditionGeneration
)

// WriteID names a write, so that it is applied once.
type WriteID = option.WriteID

// Attempt names one attempt at a write.
type Attempt = option.Attempt

// WriteOptions is what the options of a write or delete come to. The zero Write is unconditional.
type WriteOptions struct {
	Condition  Condition
	Generation kvstore.Generation
	Meta       []byte
	// TTL is 0 for the policy's, and negative for one that is not allowed.
	TTL time.Duration
	// RequireNonEvictable is set by [NonEvictableWrite].
	Pinned, RequireNonEvictable bool
}

func writeFields(o *kvstore.WriteOption) *option.WriteFields {
	return (*option.Opaque[option.WriteFields])(o).Fields()
}

// NewWriteOptions combines options.
func NewWriteOptions(options ...kvstore.WriteOption) WriteOptions {
	var p WriteOptions
	for i := range options {
		switch o := writeFields(&options[i]); o.Kind {
		case option.IfAbsent:
			p.Condition, p.Generation = ConditionAbsent, kvstore.Generation{}
		case option.IfGeneration:
			p.Condition, p.Generation = ConditionGeneration, o.Generation
		case option.Meta:
			p.Meta = o.Meta
		case option.TTL:
			if p.TTL = o.TTL; o.TTL == 0 {
				p.TTL = -1
			}
		case option.Pinned:
			p.Pinned = true
		case option.NonEvictableWrite:
			p.RequireNonEvictable = true
		}
	}
	return p
}

// IsZero reports whether no field is set.
func (p *WriteOptions) IsZero() bool {
	return p.Condition == ConditionNone && p.Generation == kvstore.Generation{} && len(p.Meta) == 0 && p.TTL == 0 && !p.Pinned && !p.RequireNonEvictable
}

// Allows reports whether the condition holds for a key whose generation is
// current, which is zero for a key with no value.
func (p *WriteOptions) Allows(current kvstore.Generation) bool {
	absent := current == kvstore.Generation{}
	switch p.Condition {
	case ConditionNone:
		return true
	case ConditionAbsent:
		return absent
	default:
		return !absent && current == p.Generation
	}
}

// List undoes [NewWriteOptions].
func (p *WriteOptions) List() []kvstore.WriteOption {
	options := []kvstore.WriteOption{kvstore.Meta(p.Meta)}
	add := func(wanted bool, o kvstore.WriteOption) {
		if wanted {
			options = append(options, o)
		}
	}
	add(p.Condition == ConditionAbsent, kvstore.IfAbsent())
	add(p.Condition == ConditionGeneration, kvstore.IfGeneration(p.Generation))
	add(p.TTL != 0, kvstore.TTL(p.TTL))
	add(p.Pinned, kvstore.Pinned())
	add(p.RequireNonEvictable, NonEvictableWrite)
	return options
}

// SrcMemory is [DstMemory] for a write.
func SrcMemory(options []kvstore.WriteOption) (t kvstore.MemoryType) {
	for i := range options {
		if o := writeFields(&options[i]); o.Kind == option.SrcMemory {
			t = kvstore.MemoryType(o.Memory)
		}
	}
	return t
}

// WithAttempt is the option of a put that a node makes for a client, under that client's stamp.
func WithAttempt(stamp Attempt) kvstore.WriteOption {
	return kvstore.WriteOption(option.Hide(option.WriteFields{Kind: option.WithAttempt, Attempt: &stamp}))
}

// AttemptOf returns that of [WithAttempt], if it is the first of the options, or else nil.
func AttemptOf(options []kvstore.WriteOption) *Attempt {
	if len(options) == 0 {
		return nil
	}
	return writeFields(&options[0]).Attempt
}

// Window is an option of a client's Reserve. Alone, it gives memory that all clients on this host share if they
// use the same key and size. It starts as zeros, and is for Bytes and Abort alone.
var Window = kvstore.WriteOption(option.Hide(option.WriteFields{Kind: option.Window}))

// IsWindow reports whether options are [Window].
func IsWindow(options []kvstore.WriteOption) bool {
	return len(options) == 1 && writeFields(&options[0]).Kind == option.Window
}
