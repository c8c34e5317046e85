package versions

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/kvstore"
)

// ID names a transaction. It is never used again.
type ID [16]byte

// Began returns when the transaction began, by its writer's clock.
func (id ID) Began() time.Time { return hidden.ID(id).Time() }

// Version describes one commit.
type Version struct {
	Number uint64
	// Time is that of the commit, by its writer's clock.
	Time        time.Time
	Transaction ID
	Tags        []string
	// Meta is that of [CommitOptions].
	Meta []byte
	// Bytes is the total length of the values, including those that other versions share.
	Keys, Bytes int64
}

func describe(v *compound.Version) Version {
	return Version{
		Number: v.Number, Time: time.Unix(0, v.Time), Transaction: ID(v.Transaction), Tags: slices.Clone(v.Tags), Meta: slices.Clone(v.Meta),
		Keys: v.Root.Keys, Bytes: v.Root.Bytes,
	}
}

// Selector chooses a version by its Tag if that is set, and otherwise by its Number. The zero Selector chooses the latest.
type Selector struct {
	Number uint64
	Tag    string
}

// ParseSelector parses a version as a user types it: a number, or a tag.
func ParseSelector(text string) (Selector, error) {
	text = strings.TrimSpace(text)
	if number, err := strconv.ParseUint(text, 10, 64); err == nil && number > 0 {
		return Selector{Number: number}, nil
	} else if compound.CheckTag(text) != nil {
		return Selector{}, fmt.Errorf("%w: %.100q is neither a version's number, from 1 up, nor a tag", parse.ErrInvalid, text)
	}
	return Selector{Tag: text}, nil
}

// checkName refuses a name that could be no key.
func checkName(name string) error { return request.CheckWrite(name, new(request.WriteOptions)) }

func readHead(ctx context.Context, c *client.Client, name string) (*compound.Head, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	return compound.ReadHead(ctx, c.Stored(), name)
}

// List returns the versions that a name keeps, from the oldest to the latest. A name that does not exist has none.
func List(ctx context.Context, c *client.Client, name string) (all []Version, _ error) {
	h, err := readHead(ctx, c, name)
	if err != nil {
		return nil, err
	}
	for i := range h.Versions {
		all = append(all, describe(&h.Versions[i]))
	}
	return all, nil
}

// Wait blocks until a name has a version whose number is above after, and returns the latest. It does not poll.
func Wait(ctx context.Context, c *client.Client, name string, after uint64) (Version, error) {
	for {
		h, err := readHead(ctx, c, name)
		if err != nil {
			return Version{}, err
		} else if h.Latest().Number > after {
			return describe(h.Latest()), nil
		}
		if _, err := c.Wait(ctx, name, h.Generation); err != nil && !errors.Is(err, kvstore.ErrNotFound) {
			return Version{}, err
		}
	}
}

func changeHead(ctx context.Context, c *client.Client, name string, change func(*compound.Head) error) error {
	if err := checkName(name); err != nil {
		return err
	}
	return compound.ChangeHead(ctx, c.Stored(), name, change)
}

// Tag gives a version a tag, and so keeps it. A tag is a letter and up to 62 more letters, digits, dots, dashes or
// underscores. A version has at most 8, and no two versions have the same.
func Tag(ctx context.Context, c *client.Client, name string, which Selector, tag string) error {
	return changeHead(ctx, c, name, func(h *compound.Head) error {
		v, err := h.Find(compound.Selector(which))
		if err != nil {
			return err
		}
		return h.AddTag(v, tag)
	})
}

// Untag removes a tag. Its version is dropped if nothing else keeps it.
func Untag(ctx context.Context, c *client.Client, name, tag string) error {
	if err := compound.CheckTag(tag); err != nil {
		return err
	}
	return changeHead(ctx, c, name, func(h *compound.Head) error {
		v, err := h.Find(compound.Selector{Tag: tag})
		if err == nil {
			v.Tags = slices.DeleteFunc(v.Tags, func(other string) bool { return other == tag })
		}
		return err
	})
}

// Keep sets how many of its last versions a name keeps, from 1 to 1,024, and drops the older ones that have no tag.
func Keep(ctx context.Context, c *client.Client, name string, count int) error {
	if err := compound.CheckKeep(count); err != nil {
		return err
	}
	return changeHead(ctx, c, name, func(h *compound.Head) error {
		h.Keep = count
		return nil
	})
}

// OpenTransaction is a transaction that has not ended. Its process may have died in the last half minute.
type OpenTransaction struct {
	Name string
	ID   ID
}

// Transactions returns the open transactions of all names with a prefix, by name, and then in the order in which they began.
// It needs a token that may write them.
func Transactions(ctx context.Context, c *client.Client, prefix string) (all []OpenTransaction, _ error) {
	if err := request.CheckRead(prefix, new(request.ReadOptions)); err != nil {
		return nil, err
	}
	open, err := compound.Transactions(ctx, c.Stored(), prefix)
	for _, one := range open {
		all = append(all, OpenTransaction{one.Name, ID(one.ID)})
	}
	return all, err
}

// Abort ends a transaction of any process, and frees what it has staged. Its commit then gives [kvstore.ErrConflict]. A
// transaction that has ended already is no error.
func Abort(ctx context.Context, c *client.Client, name string, id ID) error {
	if err := checkName(name); err != nil {
		return err
	}
	return compound.AbortTransaction(ctx, c.Stored(), name, hidden.ID(id))
}

// Copy gives the name to the versions of the name from, with their numbers and tags, in place of whatever it had. They all
// appear at once. The two names share no memory.
func Copy(ctx context.Context, c *client.Client, from, to string) error {
	source, err := readHead(ctx, c, from)
	if err != nil {
		return err
	}
	sink, err := compound.BeginImport(ctx, c.Stored(), to, source.AllowLoss)
	if err != nil {
		return err
	}
	defer sink.Abort()
	settings, err := compound.Export(ctx, c.Stored(), from, nil, sink)
	if err != nil {
		return err
	}
	return sink.Commit(settings.Keep, request.WriteOptions{})
}
