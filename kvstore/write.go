package kvstore

// WriteOption changes a write or a delete. Of several conditions, the last
// counts. The zero WriteOption does nothing.
type WriteOption struct {
	condition  Condition
	generation Generation
	meta       []byte
}

// IfGeneration applies a write or delete only if the key holds a value of
// generation g. Otherwise the result is [ErrConflict].
func IfGeneration(g Generation) WriteOption {
	return WriteOption{condition: ConditionGeneration, generation: g}
}

// IfAbsent applies a write or delete only if the key has no value. Otherwise
// the result is [ErrConflict].
func IfAbsent() WriteOption { return WriteOption{condition: ConditionAbsent} }

// Meta stores up to [MaxMetaSize] bytes beside the value. Reads and listings
// return them. The slice is not kept after the call, and deletes ignore it.
func Meta(meta []byte) WriteOption { return WriteOption{meta: meta} }

// Condition says what a [WritePlan] demands of the key.
type Condition uint8

// The conditions, named after the options that choose them.
const (
	ConditionNone Condition = iota
	ConditionAbsent
	ConditionGeneration
)

// WritePlan is what a list of [WriteOption] comes to. It is for code that
// implements writes. The zero WritePlan is unconditional.
type WritePlan struct {
	Condition  Condition
	Generation Generation
	Meta       []byte
}

// PlanWrite combines options.
func PlanWrite(options ...WriteOption) WritePlan {
	var p WritePlan
	for _, o := range options {
		if o.condition != ConditionNone {
			p.Condition, p.Generation = o.condition, o.generation
		}
		if o.meta != nil {
			p.Meta = o.meta
		}
	}
	return p
}

// Allows reports whether the condition holds for a key whose generation is
// current, which is zero for a key with no value.
func (p *WritePlan) Allows(current Generation) bool {
	absent := current == Generation{}
	switch p.Condition {
	case ConditionNone:
		return true
	case ConditionAbsent:
		return absent
	default:
		return !absent && current == p.Generation
	}
}
