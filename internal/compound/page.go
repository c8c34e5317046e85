package compound

import (
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/protocol/wire"
	"github.com/remotedram/remotedram/kvstore"
)

// MaxInline is the length of the longest value that lies in its page, and so needs no piece.
const MaxInline = 128

// Entry is one key of a version. Among a transaction's changes, one with a zero generation is a delete.
type Entry struct {
	Key        string
	Generation kvstore.Generation
	Meta       []byte
	// The value is in Layout's pieces if it has any, and otherwise in Inline.
	Inline []byte
	Layout Layout
}

// Exists reports whether e is a value. It may be nil.
func (e *Entry) Exists() bool { return e != nil && e.Generation != kvstore.Generation{} }

// Size returns the length of the value.
func (e *Entry) Size() int64 { return e.Layout.Size + int64(len(e.Inline)) }

// Info describes the value. The result has its own copy of the meta.
func (e *Entry) Info() kvstore.Info {
	return kvstore.Info{Size: e.Size(), Generation: e.Generation, Meta: append([]byte(nil), e.Meta...)}
}

func (e *Entry) code(c *wire.Coder) {
	wire.Bytes(c, &e.Key)
	c.Array(e.Generation[:])
	wire.Bytes(c, &e.Meta)
	c.Require(len(e.Key) <= kvstore.MaxKeySize && len(e.Meta) <= kvstore.MaxMetaSize)
	if c.Has(len(e.Layout.Numbers) > 0) {
		e.Layout.code(c)
	} else {
		wire.Bytes(c, &e.Inline)
	}
}

// weight returns about how many bytes of a page the entry takes.
func (e Entry) weight() int {
	return len(e.Key) + len(e.Meta) + len(e.Inline) + 8*len(e.Layout.Numbers) + 48
}

// Ref points to a page, and sums up the keys beneath it. The zero Ref is a tree with no keys.
type Ref struct {
	Name hidden.Name
	// First is the least of the keys. Bytes counts only their values.
	First       string
	Keys, Bytes int64
}

func (r *Ref) code(c *wire.Coder) {
	request.CodeName(c, &r.Name)
	wire.Bytes(c, &r.First)
	wire.Int(c, &r.Keys)
	wire.Int(c, &r.Bytes)
}

// page is a node of a tree. It has entries if it is a leaf, and otherwise children, in the order of their keys.
type page struct {
	// level is 0 for a leaf, and one more than its children's for any other page.
	level    uint64
	entries  []Entry
	children []Ref
}

// maxLevel is higher than any tree, since each level has at most half the pages of the one below it.
const maxLevel = 64

func (p *page) code(c *wire.Coder) {
	wire.Int(c, &p.level)
	if p.level == 0 {
		codeSlice(c, &p.entries, func(e *Entry) { e.code(c) })
	} else {
		codeSlice(c, &p.children, func(r *Ref) { r.code(c) })
	}
	c.Require(p.level < maxLevel && len(p.entries)+len(p.children) > 0)
}

// summary returns the page's Ref, without its name.
func (p *page) summary() (r Ref) {
	for i := range p.entries {
		r.Keys, r.Bytes = r.Keys+1, r.Bytes+p.entries[i].Size()
	}
	for _, child := range p.children {
		r.Keys, r.Bytes = r.Keys+child.Keys, r.Bytes+child.Bytes
	}
	if p.level == 0 {
		r.First = p.entries[0].Key
	} else {
		r.First = p.children[0].First
	}
	return r
}
