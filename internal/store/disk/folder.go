package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"
)

// Format is the version of the folder that this code writes, and the latest that it reads.
const Format = 2

// The names in a folder.
const (
	labelName   = "FORMAT"
	lockName    = "LOCK"
	markName    = "MARK"
	pebbleName  = "pebble"
	valuesName  = "values"
	intentsName = "intents"
)

// Label says which cluster and node a folder belongs to.
type Label struct {
	// Name is the cluster's name.
	Name string
	// Cluster is 0 until the node has joined one.
	Cluster uint64
	// Node is the incarnation that last opened it, at Address.
	Node    uint64
	Address string
}

const labelHead, labelBody = "remotedram data folder, format %d\n", "cluster %q %016x\nnode %q %016x\n"

// text returns the contents of the label's file, in one version of the format.
func (l Label) text(format int) string {
	text := fmt.Sprintf(labelHead+labelBody, format, l.Name, l.Cluster, l.Address, l.Node)
	return fmt.Sprintf("%schecksum %016x\n", text, xxh3.HashString(text))
}

// Inspect returns the label of a folder that a node of the named cluster may use. It changes nothing.
func Inspect(files vfs.FS, dir, name string) (Label, error) {
	text, err := readFile(files, files.PathJoin(dir, labelName), shortFile)
	if errors.Is(err, fs.ErrNotExist) {
		return Label{Name: name}, checkUnused(files, dir)
	} else if err != nil {
		return Label{}, err
	}
	var format int
	var label Label
	// A label that does not parse fails the comparison below.
	_, _ = fmt.Sscanf(string(text), labelHead+labelBody, &format, &label.Name, &label.Cluster, &label.Address, &label.Node)
	switch {
	case format > Format:
		return label, fmt.Errorf("it has format %d, and this version of remotedram reads up to %d; upgrade it", format, Format)
	case string(text) != label.text(format):
		return label, fmt.Errorf("%w: its file %s does not match its checksum", ErrDamaged, labelName)
	case label.Name != name:
		return label, fmt.Errorf("it belongs to a node of cluster %q, not %q; see --cluster", label.Name, name)
	}
	return label, nil
}

// checkUnused keeps a mistyped path from mixing a node's files with somebody else's.
func checkUnused(files vfs.FS, dir string) error {
	names, err := files.List(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	names = slices.DeleteFunc(names, func(name string) bool {
		return name == lockName || name == "lost+found" || strings.HasPrefix(name, labelName)
	})
	if len(names) > 0 {
		return fmt.Errorf("it holds other files, such as %q, and no %s; name an empty folder", slices.Min(names), labelName)
	}
	return err
}

// lockFolder locks a folder, and labels it with the owner's incarnation and address. The cluster in the label stays.
func lockFolder(files vfs.FS, dir string, owner Label) (lock io.Closer, label Label, err error) {
	if _, err := Inspect(files, dir, owner.Name); err != nil {
		return nil, label, err
	} else if err := makeDir(files, dir); err != nil {
		return nil, label, err
	}
	lock, err = files.Lock(files.PathJoin(dir, lockName))
	if errors.Is(err, fs.ErrPermission) {
		return nil, label, err
	} else if err != nil {
		return nil, label, fmt.Errorf("another node is using it (%w); give each node its own", err)
	}
	// Another node may have come and gone since the first look.
	label, err = Inspect(files, dir, owner.Name)
	if err == nil {
		label.Node, label.Address = owner.Node, owner.Address
		err = labelAndProtect(files, dir, label)
	}
	if err != nil {
		return nil, label, errors.Join(err, lock.Close())
	}
	return lock, label, nil
}

// labelAndProtect labels a folder and makes it private, in the order that leaves it usable if either step fails.
func labelAndProtect(files vfs.FS, dir string, label Label) error {
	if _, err := files.Stat(files.PathJoin(dir, labelName)); errors.Is(err, fs.ErrNotExist) {
		// Without a label, the parts that makePrivate creates would pass for somebody else's files.
		if err := WriteLabel(files, dir, label); err != nil {
			return err
		}
		return makePrivate(files, dir)
	}
	// The new label may have a later format, which the release that wrote the folder refuses.
	if err := makePrivate(files, dir); err != nil {
		return err
	}
	return WriteLabel(files, dir, label)
}

// makePrivate closes a folder to other users, whose access to the files in it would depend on the
// umask. A folder that belongs to somebody else, as a mounted volume may, cannot be closed, so the
// parts of it that have keys are closed in any case.
func makePrivate(files vfs.FS, dir string) error {
	_ = chmod(files, dir, 0o700)
	for _, name := range []string{pebbleName, valuesName, intentsName} {
		path := files.PathJoin(dir, name)
		if err := makeDir(files, path); err != nil {
			return err
		}
		if err := chmod(files, path, 0o700); err != nil {
			return fmt.Errorf("cannot keep other users out of %q: %w", path, err)
		}
	}
	return nil
}

// chmod does nothing on a file system in memory.
func chmod(files vfs.FS, path string, mode uint32) error {
	f, err := files.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if f.Fd() == vfs.InvalidFd {
		return nil
	}
	return unix.Fchmod(int(f.Fd()), mode)
}

// WriteLabel replaces the label of a folder, atomically and durably. The caller must have the folder open.
func WriteLabel(files vfs.FS, dir string, label Label) error {
	path := files.PathJoin(dir, labelName)
	err := writeFile(files, path+".new", func(f vfs.File) error {
		_, err := f.WriteAt([]byte(label.text(Format)), 0)
		return err
	})
	if err != nil {
		return err
	} else if err := files.Rename(path+".new", path); err != nil {
		return err
	}
	return syncDir(files, dir)
}

// makeDir makes a folder, and those above it, to last through a crash.
func makeDir(files vfs.FS, dir string) error {
	above := files.PathDir(dir)
	if _, err := files.Stat(dir); !errors.Is(err, fs.ErrNotExist) || above == dir {
		return err
	} else if err := makeDir(files, above); err != nil {
		return err
	} else if err := files.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return syncDir(files, above)
}

// syncDir makes the names in a folder durable.
func syncDir(files vfs.FS, dir string) error {
	f, err := files.OpenDir(dir)
	if err != nil {
		return err
	}
	return cmp.Or(f.Sync(), f.Close())
}

// shortFile is more than the length of any valid label or mark.
const shortFile = 4 << 10

// readFile returns up to limit bytes of a file.
func readFile(files vfs.FS, path string, limit int64) ([]byte, error) {
	f, err := files.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit))
}

// writeFile makes and syncs a file. fill must use WriteAt, since Write is allowed to change its argument.
func writeFile(files vfs.FS, path string, fill func(vfs.File) error) error {
	f, err := files.Create(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	err = fill(f)
	if err == nil {
		err = f.SyncData()
	}
	dropFromPageCache(f)
	return cmp.Or(err, f.Close())
}
