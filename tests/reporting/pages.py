from html.parser import HTMLParser


class Page(HTMLParser):
    """A report's text, tags and attributes, as a browser would take them apart."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text, self.marked = [], [], "", ""
        self._in_mark = False
        self.feed(source.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        self._in_mark = tag == "mark"

    def handle_endtag(self, tag):
        self._in_mark = False

    def handle_data(self, data):
        self.text += data
        self.marked += data * self._in_mark

    def values(self, name):
        return [value for key, value in self.attributes if key == name]
