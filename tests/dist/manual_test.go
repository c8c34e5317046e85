package dist

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

// localLink matches a link in Markdown that has no scheme. Its group is the path.
var localLink = regexp.MustCompile(`\]\(([\w./-]+)[#)]`)

func TestTheArchiveHasEveryFileThatItsManualLinksTo(t *testing.T) {
	pages, err := filepath.Glob(root + "/docs/*.md")
	must(t, err)
	var links int
	for _, page := range append(pages, root+"/README.md", root+"/CHANGELOG.md") {
		text, err := os.ReadFile(page)
		must(t, err)
		for _, match := range localLink.FindAllStringSubmatch(string(text), -1) {
			links++
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), match[1])); err != nil {
				t.Errorf("%s links to %s: %v", filepath.Base(page), match[1], err)
			}
		}
	}
	if links < len(pages) {
		t.Errorf("%d pages have only %d links", len(pages), links)
	}
}
