// Package architecture_test reads the project's Go source, and holds it to the rules of docs/design.md that the
// compiler and the linters do not know.
package architecture_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
	"testing"
)

const module = "github.com/remotedram/remotedram/"

var positions = token.NewFileSet()

// file is one parsed Go file. Its path is relative to the root of the checkout.
type file struct {
	path string
	*ast.File
}

func (f file) folder() string { return path.Dir(f.path) }
func (f file) isTest() bool   { return strings.HasSuffix(f.path, "_test.go") }

// imports returns the file's imports. Those of this module are given as folders.
func (f file) imports() (own, foreign []string) {
	for _, spec := range f.Imports {
		imported, _ := strconv.Unquote(spec.Path.Value)
		if folder, ok := strings.CutPrefix(imported, module); ok {
			own = append(own, folder)
		} else {
			foreign = append(foreign, imported)
		}
	}
	return own, foreign
}

// readSource parses every Go file that is not generated, whatever its build tags.
func readSource(t *testing.T) []file {
	t.Helper()
	root := os.DirFS("../..")
	var files []file
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (name == "bin" || name == ".git"):
			return fs.SkipDir
		case entry.IsDir() || path.Ext(name) != ".go":
			return nil
		}
		text, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		parsed, err := parser.ParseFile(positions, name, text, parser.ParseComments)
		if err == nil && !ast.IsGenerated(parsed) {
			files = append(files, file{name, parsed})
		}
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("read %d files: %v", len(files), err)
	}
	return files
}

// within reports whether name is the given folder or lies below it.
func within(name, folder string) bool {
	return name == folder || strings.HasPrefix(name, folder+"/")
}
