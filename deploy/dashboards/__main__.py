from deploy.dashboards import files

for path, text in files().items():
    path.write_text(text)
