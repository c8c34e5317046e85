package plan

import (
	"github.com/remotedram/remotedram/internal/option"
	"github.com/remotedram/remotedram/kvstore"
)

// Condition says what a [Write] demands of the key.
type Condition uint8

// The conditions, named after the options that choose them.
const (
	ConditionNone Condition = iota
	ConditionAbsent
	ConditionGeneration
)

// Write is what the options of a write or delete come to. The zero Write is unconditional.
type Write struct {
	Condition  Condition
	Generation kvstore.Generation
	Meta       []byte
}

// ForWrite combines options.
func ForWrite(options ...kvstore.WriteOption) Write {
	var p Write
	for _, opaque := range options {
		switch o := option.Opaque[option.WriteFields](opaque).Fields(); o.Kind {
		case option.IfAbsent:
			p.Condition, p.Generation = ConditionAbsent, kvstore.Generation{}
		case option.IfGeneration:
			p.Condition, p.Generation = ConditionGeneration, o.Generation
		case option.Meta:
			p.Meta = o.Meta
		}
	}
	return p
}

// Allows reports whether the condition holds for a key whose generation is
// current, which is zero for a key with no value.
func (p *Write) Allows(current kvstore.Generation) bool {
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
